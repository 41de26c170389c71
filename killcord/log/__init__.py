"""One small protocol for the log that everything travels on, and its SQLite and HTTP forms."""
