"""Telling other systems what happened: the webhook, and the audit log as OCSF events in a file or over OTLP."""
