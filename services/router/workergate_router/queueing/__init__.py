"""The queue decides which waiting request goes next."""
