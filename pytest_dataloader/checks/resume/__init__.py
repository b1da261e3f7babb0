"""Whether a loader that resumes from its saved state goes on as an unbroken run does."""
