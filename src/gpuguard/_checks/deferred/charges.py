"""What one `install()` or one scope has spent of `tolerate`. It imports no torch, since the session holds these."""


class Charges:
    def __init__(self) -> None:
        #: One item for each known sample, and one for each call whose samples are not all known.
        self.items: set[object] = set()
        #: How many calls have been tolerated, those that brought no new sample included.
        self.calls = 0
