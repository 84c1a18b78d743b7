"""The stored records: a run's directory, their schemas and their migrations."""
