"""Code that runs in the processes which the controller starts. Each folder names its process.

    controller -> reaper -> trainer -> workers
               -> template -> warm workers

Nothing here imports the controller's code.
"""
