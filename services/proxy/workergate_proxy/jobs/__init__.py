"""The job service keeps the jobs. The proxy only verifies, admits and accounts them."""
