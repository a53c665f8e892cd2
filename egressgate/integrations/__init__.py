"""egressgate's sandboxes inside other tools. Nothing else imports these modules, and their libraries are optional."""
