import torch

from taskzoo.core.pictures import captioned


def test_captions_tell_apart_letters_outside_ascii():
    drawn = [captioned(torch.ones(1, 8, 64), name) for name in ("?", "é", "ü", "μ", "ж")]
    assert len({each.numpy().tobytes() for each in drawn}) == len(drawn)


def test_a_name_that_is_not_unicode_is_drawn_with_a_question_mark():
    image = torch.ones(1, 8, 64)
    assert torch.equal(captioned(image, "caf\udce9.png"), captioned(image, "caf?.png"))
