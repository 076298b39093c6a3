import pytest

from wastebench.reporting.contents import redact_paths


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("m a=/home/ann/My Photos/w.pt b=/srv/x/y +flip", "m a=.../w.pt b=.../y +flip"),
        (r'm files=["C:\\Users\\ann\\w.pt", "/home/ann/v.pt"]', 'm files=[".../w.pt", ".../v.pt"]'),
        (r"such as \\server\ann's\1.jpg, or file:///home/ann/2.jpg", "such as .../1.jpg, or .../2.jpg"),
        ("--param 'a=/home/ann/w' --dataset ./images", "--param 'a=.../w' --dataset ./images"),
        ("hf://owner/name/x timm:owner/name https://example.org/a/b train/a/1.jpg 1 / 2 / 3", None),
    ],
)
def test_absolute_paths_are_redacted_and_other_text_is_unchanged(text, expected):
    assert redact_paths(text) == (expected or text)
