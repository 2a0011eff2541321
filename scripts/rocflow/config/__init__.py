"""The typed configuration schema, and its loading and validation."""
