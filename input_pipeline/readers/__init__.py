"""From users' files to documents and pairs."""
