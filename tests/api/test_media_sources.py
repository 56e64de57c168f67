"""From what users call a video or audio to frames and waveforms."""

import base64
import json
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import torch
from media_models import audio_file, clip, sound, video_file
from PIL import Image
from transformers import Gemma4VideoProcessor, Qwen2VLVideoProcessor
from transformers.video_utils import load_video

from rollout.client.media import pack
from rollout.common.options import EngineOptions
from rollout.text.chat.messages import read_chat, with_media
from rollout.text.media.readers import Readers
from rollout.text.media.sources import media_list, read_source

FRAMES, WAVE = clip(8, 32, 16), sound(0.5)
MP4, WAV = video_file(FRAMES), audio_file(WAVE)
EVERY_FRAME = Qwen2VLVideoProcessor()


def video(given, processor=EVERY_FRAME, **options):
    [one] = media_list("video", given)
    return Readers.of(EngineOptions.parse(options)).video.read(read_source("video", one), processor)


def audio(given, **options):
    [one] = media_list("audio", given)
    return Readers.of(EngineOptions.parse(options)).audio.read(read_source("audio", one), 16000)


def sent(kind, given):
    """As the server gets it from the client."""
    return json.loads(json.dumps(pack(None, {f"{kind}_data": [given]})[1]))[f"{kind}_data"][0]


def forms_of(data, path):
    path.write_bytes(data)
    text = base64.b64encode(data).decode()
    files = [data, path, str(path), path.as_uri(), text, f"data:a/b;base64,{text}"]
    return [*files, {"url": text}, {"base64": text}, {"bytes": data, "path": "gone"}, {"bytes": None, "path": path}]


@pytest.mark.parametrize(("container", "codec"), [("mp4", "libx264"), ("gif", "gif")])
def test_every_form_of_a_video_file_gives_the_frames_of_transformers(tmp_path, container, codec):
    forms = forms_of(video_file(FRAMES, 4, container, codec), tmp_path / "a video")
    expected, _ = load_video(str(tmp_path / "a video"), backend="pyav", sample_indices_fn=lambda **_: range(8))
    for given in (*forms, *(sent("video", form) for form in forms)):
        frames, metadata = video(given)
        np.testing.assert_array_equal(frames, expected)
        assert (metadata.fps, metadata.frames_indices) == (4, [*range(8)])


def test_frames_are_counted_where_the_header_has_no_count():
    frames, metadata = video({"video": video_file(FRAMES, 4, "webm", "libvpx"), "fps": 2})
    assert (frames.shape, metadata.frames_indices, metadata.duration) == ((4, 16, 32, 3), [0, 2, 4, 6], 2)


def test_a_video_that_is_stored_on_its_side_is_turned():
    at = MP4.index(b"tkhd") + 44  # the track's matrix
    matrix = np.array([0, 1 << 16, 0, -1 << 16, 0, 0, 0, 0, 1 << 30], ">i4").tobytes()
    np.testing.assert_array_equal(video(MP4[:at] + matrix + MP4[at + 36 :])[0], np.rot90(video(MP4)[0], -1, (1, 2)))


def test_frames_in_memory(tmp_path):
    images, paths = [*map(Image.fromarray, FRAMES)], [tmp_path / f"{index}.png" for index in range(8)]
    for image, path in zip(images, paths, strict=True):
        image.save(path)
    forms = [FRAMES, list(FRAMES), torch.from_numpy(FRAMES), images, {"video": paths}, (FRAMES, {"fps": 2})]
    for given in (*forms, *(sent("video", form) for form in forms)):
        np.testing.assert_array_equal(video(given)[0], FRAMES)


def test_a_rate_takes_the_place_of_the_processors_count():
    processor = Gemma4VideoProcessor()
    assert video({"video": MP4, "fps": 1}, processor)[1].frames_indices == [0, 4]
    assert processor.num_frames == 32
    with pytest.raises(ValueError, match=r"num_frames=32.*exceeds .?total_num_frames=8"):
        video(MP4, processor)


def test_every_form_of_audio_gives_its_waveform(tmp_path):
    text = base64.b64encode(WAV).decode()
    forms = [*forms_of(WAV, tmp_path / "a sound"), {"data": text, "format": "wav"}, WAVE, WAVE.tolist()]
    forms += [torch.from_numpy(WAVE).double(), (WAVE, 16000), np.stack([WAVE] * 2), np.stack([WAVE] * 2, 1)]
    forms.append({"array": WAVE, "sampling_rate": np.int64(16000), "path": "gone.wav"})
    for given in (*forms, *(sent("audio", form) for form in forms)):
        np.testing.assert_array_equal(audio(given), WAVE)


def test_a_tag_in_latin_1_does_not_matter():
    encoder = WAV.index(b"Lavf")
    np.testing.assert_array_equal(audio(WAV[:encoder] + "é".encode("latin-1") + WAV[encoder + 1 :]), WAVE)


def test_audio_is_resampled():
    def tone(rate):
        return 0.5 * np.sin(2000 * np.arange(rate // 2) / rate, dtype=np.float32)

    files = audio_file(tone(44100), 44100, "flac", "flac"), audio_file(tone(8000), 8000, codec="pcm_s16le")
    for given in (*files, {"array": tone(48000), "sampling_rate": 48000}):
        np.testing.assert_allclose(audio(given)[50:-50], tone(16000)[50:-50], atol=2e-3)


@pytest.mark.parametrize(
    ("read", "sources", "limits"),
    [
        (video, [MP4], {"max_video_bytes": len(MP4)}),
        (video, [MP4, (FRAMES, {"fps": 4})], {"max_video_frames": 8, "max_video_seconds": 2}),
        (video, [MP4, FRAMES], {"max_video_pixels": 8 * 512}),
        (video, [FRAMES], {"max_image_pixels": 512}),
        (audio, [WAV], {"max_audio_bytes": len(WAV)}),
        (audio, [audio_file(sound(2)), sound(2), (sound(2, 8000), 8000)], {"max_audio_seconds": 2}),
    ],
)
def test_limits_are_exact(read, sources, limits):
    for source in sources:
        for name, limit in limits.items():
            read(source, **{name: limit})
            with pytest.raises(ValueError, match=name):
                read(source, **{name: limit - 1})


def test_the_frames_that_are_not_kept_are_bounded_too():
    with pytest.raises(ValueError, match="max_image_pixels"):
        video(MP4, max_image_pixels=500)
    with pytest.raises(ValueError, match="256 times max_video_pixels"):
        video({"video": video_file(np.zeros((520, 16, 16, 3), np.uint8)), "num_frames": 2}, max_video_pixels=512)


@pytest.mark.parametrize(
    ("read", "given", "cause"),
    [
        (video, b"", "damaged, or not an MP4"),
        (video, MP4[: len(MP4) // 2], "damaged"),
        (video, MP4[:48] + bytes(1500) + MP4[1548:], "damaged|cannot be decoded"),
        (video, audio_file(WAVE, container="mp4", codec="aac"), "no video stream"),
        (video, 3, "a video must be"),
        (video, FRAMES[0], "frames of three axes"),
        (video, FRAMES[..., :2], r"\[height, width, 3\]"),
        (video, FRAMES.astype(int), "type int64"),
        (video, FRAMES * np.nan, "finite"),
        (video, [FRAMES[0], FRAMES[0, :8]], "different shapes"),
        (video, {"video": []}, "number of a video's frames"),
        (video, {"video": MP4, "url": "a"}, "must hold one video"),
        (video, {"video": MP4, "max_pixels": 64}, "max_pixels=64 is not supported"),
        (video, {"video": MP4, "fps": 1, "num_frames": 2}, "only one of"),
        (video, {"video": MP4, "fps": 1, "do_sample_frames": False}, "only one of"),
        (video, {"video": MP4, "fps": 0}, "fps must be in"),
        (video, {"video": MP4, "video_metadata": {"fps": 2}}, "a file has its own"),
        (video, {"video": FRAMES, "fps": 2}, "the frames' own"),
        (video, (FRAMES, {"rate": 2}), "unknown key of video_metadata"),
        (video, (FRAMES, {"total_num_frames": 80}), "say which in frames_indices"),
        (video, (FRAMES, {"total_num_frames": 80, "frames_indices": [0]}), "1 entries where 8"),
        (video, {"video": {"dtype": "uint8", "shape": [9, 9, 9, 3], "base64": "AAAA"}}, "3 bytes are no array"),
        (audio, b"RIFF", "damaged, or not a WAV"),
        (audio, MP4, "no audio stream"),
        (audio, {"audio": WAV, "sampling_rate": 8000}, "file has its own"),
        (audio, (WAVE, 1), "sampling_rate must be"),
        (audio, np.zeros(0), "no samples"),
        (audio, np.zeros(9, np.int16), "type int16"),
        (audio, np.zeros((9, 9)), "up to 8 channels"),
        (audio, audio_file(WAVE * np.inf), "finite"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_sources_are_refused_with_the_cause(read, given, cause):
    with pytest.raises(ValueError, match=cause) as caught:
        read(given)
    assert len(str(caught.value)) < 400


class Host(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.seen.append(self.path)
        self.send_response(200)
        self.end_headers()
        self.wfile.write(self.server.data)

    def log_message(self, *_):
        pass


@pytest.mark.parametrize(("read", "data"), [(video, MP4), (audio, WAV)], ids=["video", "audio"])
def test_paths_and_urls_need_permission_and_a_playlist_is_not_followed(tmp_path, monkeypatch, read, data):
    (path := tmp_path / "a.mp4").write_bytes(data)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match="allowed_local_media_path"):
        read(path, allowed_local_media_path=str(tmp_path / "media"))
    with ThreadingHTTPServer(("127.0.0.1", 0), Host) as host:
        host.seen, host.data, name = [], data, f"127.0.0.1:{host.server_port}"
        threading.Thread(target=host.serve_forever, args=(0.01,), daemon=True).start()
        with pytest.raises(ValueError, match="allowed_media_domains"):
            read(f"http://{name}/a.mp4")
        hls = f"#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\nhttp://{name}/a.mp4\n#EXT-X-ENDLIST\n"
        for playlist in ("ffconcat version 1.0\nfile a.mp4\n", hls):
            with pytest.raises(ValueError, match="damaged, or not"):
                read(playlist.encode(), allowed_media_domains=[name])
        read(f"http://{name}/b.mp4", allowed_media_domains=[name])
        host.shutdown()
    assert host.seen == ["/b.mp4"]


def test_only_files_need_pyav(monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    assert (len(video(FRAMES)[0]), len(audio(WAVE))) == (8, 8000)
    with pytest.raises(ValueError, match="decoding video needs PyAV"):
        video(MP4)


def test_media_are_taken_out_of_messages_and_put_back():
    parts = [
        {"type": "video_url", "video_url": {"url": "a", "fps": 1}},
        {"type": "input_audio", "input_audio": {"data": "UklG", "format": "wav"}},
        {"type": "video", "video": ["b", "c"], "audio": None},
        {"type": "audio_url", "audio_url": {"url": "d"}},
        {"type": "video"},
        {"type": "audio", "path": "e"},
    ]
    messages, media = read_chat([{"role": "user", "content": parts}])
    assert messages[0]["content"] == [{"type": "video"}, {"type": "audio"}] * 3
    videos = [{"video": "a", "fps": 1}, {"video": ["b", "c"]}, None]
    assert media == {"video": videos, "audio": ["data:;base64,UklG", "d", "e"]}
    assert read_chat(with_media(messages, media)) == (messages, media)
    for part, cause in (
        ({"type": "video", "fps": 1}, "fps=1"),
        ({"type": "video", "url": "a", "nframes": 4}, "nframes"),
    ):
        with pytest.raises(ValueError, match=f"{cause}.* not supported"):
            read_chat([{"role": "user", "content": [part]}])
