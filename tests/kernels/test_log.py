import pytest

from comfy_w6a8.kernels.log import log, warn_once

NAME = "mod\u00e8le\x1b]0;title\x07\r\n\u202e 100%.safetensors"


@pytest.mark.parametrize("say", [warn_once, log.warning, lambda name: log.info("loaded %s", name)])
def test_a_name_sends_no_control_character_to_the_terminal(say, caplog):
    with caplog.at_level("INFO", "comfy_w6a8"):
        say(NAME)
    (message,) = caplog.messages
    assert message.endswith("mod\u00e8le" + r"\x1b]0;title\x07\r\n\u202e 100%.safetensors")
