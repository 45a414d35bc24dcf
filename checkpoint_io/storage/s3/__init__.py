"""S3, and the object stores that speak its protocol."""
