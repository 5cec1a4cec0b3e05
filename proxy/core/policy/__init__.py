"""What is added to a request, and the routes and model table that choose it."""
