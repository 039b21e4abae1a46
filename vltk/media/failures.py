"""What an unusable picture and an unusable video have in common."""


class BadMedia(Exception):
    """It costs its row. `failure` is the class that the index records, and `message` the cause."""

    def __init__(self, failure: str, message: str) -> None:
        super().__init__(failure, message)
        self.failure, self.message = failure, message

    def __str__(self) -> str:
        return self.message
