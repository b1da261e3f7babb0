"""The `resume` setting: does a loader go on from its saved state as if it had never stopped?"""
