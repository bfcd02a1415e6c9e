"""Routes for an organization's admins and the installation's operator."""
