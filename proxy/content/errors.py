"""The two ways in which content cannot be judged. No message quotes the content, which may hold a secret."""


class Unreadable(ValueError):
    """The content is not what its protocol says, or an origin could read it in another way than we would."""


class ContentTooLarge(Unreadable):
    """The content is past a limit on its size, its nesting or its expansion."""
