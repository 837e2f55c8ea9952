"""What a video's tags, index, sound and missing end mean, in the shared cases and in files of our own."""

import re
from fractions import Fraction

import av
import numpy as np
import pytest

from taskzoo.errors import DataError
from taskzoo.io.files import list_files
from taskzoo.io.video import VIDEO_SUFFIXES, probe_video, probing, read_frame, read_frames, write_video
from tests.io.test_video import FRAMES, error, sound_of
from tests.videos import moving_frames, save_video

NOISE = np.random.default_rng(0).integers(0, 256, (20, 32, 48, 3), np.uint8)
#: Kr and Kb of each matrix.
WEIGHTS = {1: (0.2126, 0.0722), 6: (0.299, 0.114), 9: (0.2627, 0.0593)}


@pytest.fixture(autouse=True)
def nothing_remarked(monkeypatch):
    monkeypatch.setattr(probing, "_remarked", set())


def first_frame(file):
    with av.open(str(file)) as container:
        return next(container.decode(video=0))


def copy_of(source, folder):
    write_video(folder / "copy.mp4", read_frames(source), source)
    return folder / "copy.mp4"


def assert_any_frame_is_as_in_order(file):
    with av.open(str(file)) as container:
        count = sum(1 for _ in container.decode(video=0))
    frames = list(read_frames(file))
    assert len(frames) == count
    for number in range(count - 1, -1, -6):
        np.testing.assert_array_equal(read_frame(file, number), frames[number])


def remux(source, target, change):
    with av.open(str(source)) as old, av.open(str(target), "w") as new:
        stream = new.add_stream_from_template(old.streams.video[0])
        for number, packet in enumerate(each for each in old.demux(video=0) if each.size):
            packet = change(number, packet)
            packet.stream = stream
            new.mux(packet)
    return target


def flat(path, width, height, **tags):
    """Save one frame whose Y'CbCr is (120, 90, 100)."""
    with av.open(str(path), "w") as output:
        stream = output.add_stream(
            "libx264", 25, {"qp": "0", "preset": "ultrafast"}, width=width, height=height
        )
        stream.pix_fmt = "yuv444p"
        for name, value in tags.items():
            setattr(stream.codec_context, name, value)
        planes = np.tile(np.array([120, 90, 100], np.uint8)[:, None, None], (1, height, width))
        output.mux(stream.encode(av.VideoFrame.from_ndarray(planes, "yuv444p")) + stream.encode())
    return path


def test_the_shared_cases(shared, tmp_path):
    cases = shared / "cases"
    assert probe_video(old := cases / "video_old_x264/input/clip.mkv").frames == 125
    assert_any_frame_is_as_in_order(old)
    hdr = first_frame(copy_of(cases / "video_hdr_tags/input/hdr.mp4", tmp_path))
    assert (hdr.color_primaries, hdr.color_trc, hdr.colorspace) == (9, 18, 9)
    for name in ("tagged", "untagged"):
        pixels = read_frame(cases / f"video_untagged_hd/input/{name}.mp4", 0)
        assert pixels[360, 640].tolist() == pytest.approx([39, 195, 45], abs=1.01)
    files = list_files(cases / "video_raw_h264/input", VIDEO_SUFFIXES)
    assert [len(list(read_frames(file))) for file in files] == [9, 9]
    for name in ("cut_1488_of_1500.mkv", "cut_20_of_60.mts", "cut_8_of_60.y4m"):
        with pytest.raises(DataError, match="cut off"):
            probe_video(cases / "video_cut/input" / name)


@pytest.mark.parametrize(
    ("name", "channels"), [("mp3_11k.flv", [1]), ("pcm51.mkv", [6]), ("unknown_audio.mov", [])]
)
def test_the_shared_cases_of_sound(name, channels, shared, tmp_path, caplog):
    with av.open(str(copy_of(shared / "cases/audio_tracebacks/input" / name, tmp_path))) as copy:
        assert [track.channels for track in copy.streams.audio] == channels
    assert ("left out" in caplog.text) == (not channels)


@pytest.mark.parametrize(
    ("size", "tags", "matrix"),
    [
        ((1278, 16), {}, 6),
        ((1280, 16), {}, 1),
        ((16, 576), {}, 6),
        ((16, 578), {}, 1),
        ((1280, 16), {"colorspace": 6}, 6),
        ((16, 16), {"colorspace": 1, "color_range": 2}, 1),
        ((16, 16), {"colorspace": 9, "color_primaries": 9, "color_trc": 16}, 9),
        ((16, 16), {"colorspace": 1, "color_primaries": 12, "color_trc": 13}, 1),
    ],
)
def test_colours_follow_the_tags_or_else_the_size_and_a_copy_keeps_them(size, tags, matrix, tmp_path):
    source = flat(tmp_path / "a.mp4", *size, **tags)
    is_full = tags.get("color_range") == 2
    luma, blue, red = np.array([120 - 16 * (not is_full), -38, -28]) / (255 if is_full else [219, 224, 224])
    kr, kb = WEIGHTS[matrix]
    red, blue = luma + 2 * (1 - kr) * red, luma + 2 * (1 - kb) * blue
    wanted = 255 * np.array([red, (luma - kr * red - kb * blue) / (1 - kr - kb), blue])
    assert read_frame(source, 0)[8, 8] == pytest.approx(wanted, abs=1)
    copy = copy_of(source, tmp_path)
    assert read_frame(copy, 0)[8, 8] == pytest.approx(wanted, abs=2.5)
    frame = first_frame(copy)
    assert (frame.color_primaries, frame.color_trc) == (
        tags.get("color_primaries", 2),
        tags.get("color_trc", 2),
    )


def test_a_matrix_that_ffmpeg_lacks_is_named(tmp_path):
    file = flat(tmp_path / "a.mp4", 16, 16, colorspace=8)
    with pytest.raises(av.FFmpegError):
        first_frame(file).reformat(format="gbrp")
    with pytest.raises(DataError, match="does not convert its colour matrix"):
        probe_video(file)


def test_a_copy_keeps_oblong_pixels(tmp_path):
    source = flat(tmp_path / "a.mp4", 32, 16, sample_aspect_ratio=Fraction(4, 3))
    assert probe_video(copy_of(source, tmp_path)).pixel_aspect == Fraction(4, 3)


def test_interlacing_and_a_rate_that_may_be_a_guess_are_mentioned_once(tmp_path, caplog):
    for name in ("a", "b"):
        file = save_video(tmp_path / f"{name}.mp4", FRAMES, codec_options={"flags": "+ildct"})
        assert_any_frame_is_as_in_order(file)
    probe_video(save_video(tmp_path / "c.mjpeg", FRAMES[:2], "mjpeg", "yuvj420p"))
    assert [each.count("interlaced") + 2 * each.count("25 frames") for each in caplog.messages] == [1, 2]


def test_an_old_encoders_note_holds_after_a_seek(tmp_path):
    """FFmpeg decodes lossless H.264 otherwise if the first packet says that an x264 before 151 wrote it."""
    waves = np.sin(np.arange(32)[:, None] / 3 + np.arange(20)[:, None, None]) * 60 + 128
    frames = (waves[..., None] + NOISE[:, :1] // 8).astype(np.uint8)
    new = save_video(tmp_path / "new.mkv", frames, layout="yuv444p", codec_options={"qp": "0"})
    (old := tmp_path / "old.mkv").write_bytes(
        re.sub(rb"x264 - core \d{3}", b"x264 - core 148", new.read_bytes())
    )
    assert not np.array_equal(list(read_frames(old))[-1], read_frame(new, 19))
    assert_any_frame_is_as_in_order(old)


@pytest.mark.parametrize("codec", ["libx264", "mpeg4"])
def test_an_index_that_calls_every_frame_a_keyframe(codec, tmp_path):
    def mark(_, packet):
        packet.is_keyframe = True
        return packet

    source = save_video(tmp_path / "a.mp4", FRAMES, codec)
    assert_any_frame_is_as_in_order(remux(source, tmp_path / "b.mp4", mark))


def test_a_recording_that_joined_a_stream_begins_at_its_first_keyframe(tmp_path):
    file = save_video(tmp_path / "a.ts", FRAMES, ticks=[*range(20), *range(25, 35)])
    with av.open(str(file)) as container:
        packets = [packet for packet in container.demux(video=0) if packet.size]
    whole = file.read_bytes()
    file.write_bytes(whole[: packets[0].pos] + whole[packets[2].pos :])
    skipped = next(number for number, packet in enumerate(packets) if number and packet.is_keyframe)
    assert error(list(read_frames(file)), FRAMES[skipped:]) < 2.5
    assert np.diff(probe_video(file).seconds).max() == pytest.approx(0.6)


@pytest.mark.parametrize(
    ("name", "codec", "sound"),
    [
        ("a.mkv", "libx264", "aac"),
        ("a.mp4", "libx264", "aac"),
        ("a.avi", "mjpeg", "mp3"),
        ("a.wmv", "wmv2", None),
        ("a.flv", "libx264", "aac"),
        ("a.ts", "libx264", None),
        ("a.m2ts", "libx264", "ac3"),
        ("a.ogv", "libvpx", None),
        ("a.ivf", "libvpx", None),
        ("a.y4m", "rawvideo", None),
        ("live.mkv", "libx264", None),
        ("a.mpg", "mpeg2video", "mp2"),
        ("a.vob", "mpeg2video", None),
        ("a.mjpeg", "mjpeg", None),
    ],
)
def test_a_cut_anywhere_is_refused(name, codec, sound, tmp_path):
    options = {"a.mp4": {"movflags": "faststart"}, "live.mkv": {"live": "1"}}.get(name)
    layout = "yuvj420p" if codec == "mjpeg" else "yuv420p"
    whole = save_video(tmp_path / name, NOISE, codec, layout, sound=sound, options=options).read_bytes()
    assert probe_video(tmp_path / name).frames == 20
    for share in (0.41, 0.83, 0.97, 0.998):
        (cut := tmp_path / f"{share}{name}").write_bytes(whole[: int(len(whole) * share) | 1])
        with pytest.raises(DataError, match="cut off"):
            probe_video(cut)


@pytest.mark.parametrize(
    ("name", "options", "appended"),
    [
        ("live.mkv", {"live": "1"}, b""),
        ("fragments.mp4", {"movflags": "frag_keyframe+empty_moov"}, b""),
        ("phone.mp4", None, b"a trailer that is no box"),
        ("padded.avi", None, bytes(512)),
    ],
    ids=["live", "fragments", "phone", "padded"],
)
def test_a_whole_file_of_an_unusual_form_is_not_called_cut(name, options, appended, tmp_path):
    file = save_video(tmp_path / name, FRAMES, options=options)
    file.write_bytes(file.read_bytes() + appended)
    assert probe_video(file).frames == 30


def test_a_camcorders_dv_has_its_rate_and_shows_a_cut(tmp_path):
    file = save_video(tmp_path / "a.dv", moving_frames(2, 576, 720), "dvvideo", rate=25)
    assert (probe_video(file).rate, probe_video(file).seconds[1]) == (25, pytest.approx(0.04))
    file.write_bytes(file.read_bytes()[:-5000])
    with pytest.raises(DataError, match="cut off"):
        probe_video(file)


def test_videos_that_are_not_read_are_named(tmp_path, caplog):
    save_video(tmp_path / "a.h264", FRAMES[:2]).rename(tmp_path / "bare")
    (tmp_path / "b.seq").touch()
    assert list_files(tmp_path, VIDEO_SUFFIXES) == []
    assert "(bare)" in caplog.text and "(b.seq)" in caplog.text


@pytest.mark.parametrize(
    ("name", "sound", "rate", "layout", "channels"),
    [
        ("a.mkv", "mp3", 8000, "mono", 1),
        ("a.mkv", "pcm_s16le", 8000, "quad", 4),
        ("a.mov", "pcm_s24le", 96_000, "7.1", 8),
        ("a.mkv", "ac3", 48_000, "5.1(side)", 6),
    ],
)
def test_any_sound_is_carried_over(name, sound, rate, layout, channels, tmp_path):
    source = save_video(tmp_path / name, FRAMES[:5], sound=sound, sound_form=(rate, layout))
    with av.open(str(copy := copy_of(source, tmp_path))) as container:
        assert container.streams.audio[0].channels == channels
    assert np.abs(np.fft.rfft(sound_of(copy), 48_000)).argmax() == 440


def test_sound_without_a_decoder_or_with_damage_does_not_cost_the_pictures(tmp_path, caplog):
    whole = save_video(tmp_path / "a.mkv", FRAMES, sound="mp2").read_bytes()
    with av.open(str(tmp_path / "a.mkv")) as container:
        packet = bytes(list(container.demux(audio=0))[-20])
    (tmp_path / "unknown.mkv").write_bytes(whole.replace(b"A_MPEG/L2", b"A_NOVEL/X"))
    (tmp_path / "damaged.mkv").write_bytes((b"\1" * len(packet)).join(whole.rsplit(packet, 1)))
    for name, warning in (("unknown", "left out"), ("damaged", "ends there")):
        assert probe_video(copy_of(tmp_path / f"{name}.mkv", tmp_path)).frames == 30
        assert warning in caplog.messages[-1]
