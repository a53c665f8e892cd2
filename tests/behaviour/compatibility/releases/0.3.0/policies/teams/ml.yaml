allow: [hub.example]
deny_explicit: [bad.cdn.example]
