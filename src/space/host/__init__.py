"""One machine's installation: set-up, diagnosis, and the supervisor behind `space up`."""
