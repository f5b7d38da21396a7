"""weight-loader verify"""


def command() -> None: ...
