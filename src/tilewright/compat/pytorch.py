"""All contact with PyTorch's private names."""


def install() -> None:
    return None
