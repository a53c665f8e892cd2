"""HTTP/1.0 and HTTP/1.1. What is passed on is always written anew from what was parsed, with one clear framing."""
