"""Videos as cameras and editors save them, against the frames that went in and against OpenCV."""

import multiprocessing
from fractions import Fraction

import av
import cv2
import numpy as np
import pytest
from PIL import Image

from taskzoo.errors import DataError
from taskzoo.io.video import probe_video, read_frame, read_frames, write_video
from tests.videos import moving_frames, save_video

FRAMES = moving_frames()
FORMS = {
    "h264.mp4": {},
    "h264.MOV": {"sound": "pcm_s16le"},
    "h264.mkv": {"sound": "aac"},
    "h264.avi": {},
    "h264.mts": {"sound": "ac3"},
    "h264.flv": {},
    "hevc.mp4": {"codec": "libx265"},
    "mpeg4.avi": {"codec": "mpeg4", "sound": "mp3"},
    "mpeg4.mp4": {"codec": "mpeg4", "sound": "aac"},
    "mpeg2.mpg": {"codec": "mpeg2video", "rate": 25, "sound": "mp2"},
    "mjpeg.avi": {"codec": "mjpeg", "layout": "yuvj420p"},
    "vp9.webm": {"codec": "libvpx-vp9", "sound": "libopus"},
    "wmv2.wmv": {"codec": "wmv2"},
    "ffv1.mkv": {"codec": "ffv1", "layout": "bgr0"},
    "raw.y4m": {"codec": "rawvideo"},
    "vp8.ivf": {"codec": "libvpx"},
    "h264.ts": {"sound": "aac"},
    "h264.nut": {},
    "mpeg2.mxf": {"codec": "mpeg2video", "rate": 25},
    "raw.h264": {},
    "raw.hevc": {"codec": "libx265"},
    "raw.m2v": {"codec": "mpeg2video", "rate": 30},
    "raw.mjpeg": {"codec": "mjpeg", "layout": "yuvj420p", "rate": 25},
    "a: b [1], 写真%03d.mp4": {},
}


def error(ours, theirs):
    return np.abs(np.array(ours, float) - theirs).mean(axis=(-3, -2, -1)).max()


def sound_of(path):
    with av.open(f"file:{path}") as container:
        resampler = av.AudioResampler("fltp", "mono", 48_000)
        frames = [each for frame in container.decode(audio=0) for each in resampler.resample(frame)]
        return np.concatenate([frame.to_ndarray()[0] for frame in frames])


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_its_frames_in_order_and_by_number(name, tmp_path):
    file = save_video(tmp_path / name, FRAMES, **FORMS[name])
    info = probe_video(file)
    assert (info.frames, info.height, info.width) == FRAMES.shape[:3]
    assert info.seconds == pytest.approx(np.arange(30) / FORMS[name].get("rate", 10), abs=1e-3)
    frames = list(read_frames(file))
    assert error(frames, FRAMES) < 2.5 < error(frames[1:], FRAMES[:-1])
    for number in [*np.random.default_rng(0).integers(0, 30, 40), 29, 0, 1, 1, 2]:
        np.testing.assert_array_equal(read_frame(file, number), frames[number])


@pytest.mark.parametrize("name", FORMS)
def test_a_copy_keeps_colours_times_and_sound(name, tmp_path):
    source = save_video(tmp_path / name, FRAMES, **FORMS[name])
    write_video(tmp_path / "out.mp4", iter(FRAMES), source)
    assert error(list(read_frames(tmp_path / "out.mp4")), FRAMES) < 3
    assert probe_video(tmp_path / "out.mp4").seconds == pytest.approx(probe_video(source).seconds, abs=1e-4)
    if "sound" in FORMS[name]:
        sound = sound_of(tmp_path / "out.mp4")
        assert len(sound) == pytest.approx(len(sound_of(source)), abs=3000)
        assert np.abs(np.fft.rfft(sound, 48_000)).argmax() == 440


def test_a_real_video_reads_as_in_opencv(shared):
    file = shared / "samples/mirror_mouse/videos/test_vid.mp4"
    peer = cv2.VideoCapture(str(file))
    assert probe_video(file).frames == peer.get(cv2.CAP_PROP_FRAME_COUNT)
    theirs = [peer.read()[1][..., ::-1] for _ in range(300)]
    for number in (299, 33, 0, 251):
        assert (
            error(read_frame(file, number), theirs[number]) < 1.5 < error(theirs[number - 1], theirs[number])
        )


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, -90])
def test_a_phones_video_is_upright(degrees, mirrored, tmp_path):
    file = save_video(tmp_path / "a.mp4", FRAMES[:3], degrees=degrees, hflip=mirrored)
    shown = np.rot90(FRAMES[1], degrees // 90)[:, :: -1 if mirrored else 1]
    assert (probe_video(file).height, probe_video(file).width) == shown.shape[:2]
    assert error(read_frame(file, 1), shown) < 2.5
    if not mirrored:
        assert error(read_frame(file, 0), cv2.VideoCapture(str(file)).read()[1][..., ::-1]) < 2.5


def test_uneven_times_are_read_and_kept(tmp_path):
    ticks = np.cumsum(np.random.default_rng(0).integers(1, 4, 30)).tolist()
    source = save_video(tmp_path / "a.mkv", FRAMES, ticks=ticks)
    write_video(tmp_path / "b.mp4", read_frames(source), source)
    for file in (source, tmp_path / "b.mp4"):
        assert probe_video(file).seconds == pytest.approx((np.array(ticks) - ticks[0]) / 10)


def test_a_trimmed_clip_begins_where_players_begin_it(tmp_path):
    file = save_video(tmp_path / "a.mp4", FRAMES, ticks=range(-3, 27))
    assert probe_video(file).frames == 27
    assert error([read_frame(file, number) for number in (0, 12)], FRAMES[[3, 15]]) < 2.5


def test_ten_bits_odd_sides_and_grey_are_kept(tmp_path):
    ramp = np.linspace(20_000, 24_000, 33 * 47).reshape(33, 47, 1).astype(np.uint16)
    write_video(tmp_path / "a.mp4", [ramp] * 3, rate=29.97, crf=0)
    assert probe_video(tmp_path / "a.mp4").rate == pytest.approx(Fraction(2997, 100), rel=1e-3)
    frame = read_frame(tmp_path / "a.mp4", 2)
    assert frame.dtype == np.uint16 and len(np.unique(frame)) > 40
    assert error(frame, ramp) < 128


def test_forked_workers_keep_their_own_place(tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (30, 64, 64, 3), np.uint8)
    file = save_video(tmp_path / "a.mkv", noise, "ffv1", "bgr0")
    read_frame(file, 0)
    with multiprocessing.get_context("fork").Pool(2) as pool:
        np.testing.assert_array_equal(pool.starmap(read_frame, [(file, each) for each in range(30)]), noise)
    np.testing.assert_array_equal([read_frame(file, each) for each in range(30)], noise)


@pytest.mark.parametrize("name", ["a.mp4", "streamable.mp4", "a.mkv", "a.avi"])
def test_an_unfinished_copy_is_refused(name, tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (30, 64, 64, 3), np.uint8)
    with av.open(
        str(tmp_path / name), "w", options={"movflags": "faststart"} if "stream" in name else {}
    ) as out:
        stream = out.add_stream("mpeg4", 10, width=64, height=64)
        for pixels in noise:
            out.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        out.mux(stream.encode())
    whole = (tmp_path / name).read_bytes()
    assert probe_video(tmp_path / name).frames == 30
    (tmp_path / name).write_bytes(whole[: len(whole) * 2 // 3])
    with pytest.raises(DataError, match=f"{name}: the video is damaged or cut off"):
        probe_video(tmp_path / name)


def test_other_files_are_named_for_what_they_are(tmp_path):
    save_video(tmp_path / "real.mp4", FRAMES)
    Image.fromarray(FRAMES[0]).save(tmp_path / "still.mp4", "PNG")
    (tmp_path / "empty.mp4").touch()
    (tmp_path / "list.mp4").write_text("ffconcat version 1.0\nfile real.mp4\n")
    causes = {"still": "a PNG image", "empty": "is empty", "list": "a playlist", "gone": "does not exist"}
    for stem, cause in causes.items():
        with pytest.raises(DataError, match=f"{stem}.mp4: .*{cause}"):
            probe_video(tmp_path / f"{stem}.mp4")
    with pytest.raises(DataError, match="no frame 30"):
        read_frame(tmp_path / "real.mp4", 30)


def test_altered_bytes_give_frames_or_a_message(tmp_path):
    whole = save_video(tmp_path / "whole.mp4", FRAMES).read_bytes()
    random = np.random.default_rng(0)
    refused = 0
    for trial in range(60):
        altered = np.frombuffer(whole, np.uint8).copy()
        altered[random.integers(0, len(whole), 6)] = random.integers(0, 256, 6)
        altered.tofile(file := tmp_path / f"{trial}.mp4")
        try:
            assert sum(1 for _ in read_frames(file)) == probe_video(file).frames
        except DataError:
            refused += 1
    assert refused > 10


def test_a_failure_while_writing_leaves_no_file(tmp_path):
    def frames():
        yield from FRAMES[:5]
        raise KeyError("stop")

    with pytest.raises(KeyError):
        write_video(tmp_path / "a.mp4", frames())
    assert list(tmp_path.iterdir()) == []


def test_the_same_frames_give_the_same_file_whatever_the_memory_held(tmp_path):
    rng = np.random.default_rng(0)
    squares = rng.integers(0, 255, (10, 14, 3), np.uint8).repeat(10, 0).repeat(10, 1)
    frames = [squares[3 * step : 3 * step + 64, 7 * step : 7 * step + 96] for step in range(6)]
    files = set()
    for _ in range(30):
        litter = [rng.integers(-20, 20, size, np.int16) for size in rng.integers(100, 300_000, 20)]
        del litter
        write_video(tmp_path / "a.mp4", frames)
        files.add((tmp_path / "a.mp4").read_bytes())
    assert len(files) == 1
