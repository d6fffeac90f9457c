"""The files of known failures: reading them, matching cases, and keeping them up to date."""
