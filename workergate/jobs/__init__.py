"""This package stores jobs on disk, where the proxy writes them and the reporter reads them."""
