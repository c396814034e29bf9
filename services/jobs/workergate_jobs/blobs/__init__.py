"""Payloads and results are blobs: in a folder, in an S3 bucket, or in Redis."""
