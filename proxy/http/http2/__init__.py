"""HTTP/2 (RFC 9113). hyperframe parses its frames, and hpack decodes its header blocks. h2 only names errors."""
