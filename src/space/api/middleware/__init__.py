"""What happens to a request before and around its route."""
