allow: []
