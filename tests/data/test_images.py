from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal, assert_equal
from PIL import Image
from sources import batches, net_of, pictures, png

import torchdag as td
from torchdag.data import ImageData, read_image

IMAGES = pictures(3)


def test_colours_come_as_blue_green_red():
    Image.new("RGB", (3, 2), (250, 120, 10)).save("a.png")
    image = read_image("a.png")
    assert (image.shape, image.dtype, image[:, 0, 0].tolist()) == ((3, 2, 3), np.uint8, [10, 120, 250])
    assert image.flags.writeable and image.flags.c_contiguous


@pytest.mark.parametrize(("name", "grey"), [("a.png", 123), ("a.bmp", 124), ("a.jpg", 124)])
def test_grey_is_rounded_as_opencv_does_for_each_format(name, grey):
    Image.new("RGB", (3, 2), (10, 200, 30)).save(name, quality=100)  # 123.81
    assert_array_equal(read_image(name, color=False), np.full((1, 2, 3), grey))


@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "RGBA", "I;16"])
def test_any_mode_gives_three_bytes(mode):
    pattern = np.array([[0, 255, 255], [255, 0, 0]], np.uint8)
    image = Image.fromarray(pattern * np.uint16(256) + 99) if mode == "I;16" else Image.fromarray(pattern).convert(mode)
    image.save("a.png")
    assert_array_equal(read_image("a.png"), [pattern] * 3)
    assert_array_equal(read_image("a.png", color=False), [pattern])


def test_a_photo_is_turned_upright():
    image, exif = Image.fromarray(IMAGES[0, 0]), Image.Exif()
    exif[274] = 6
    image.save("plain.jpg")
    image.save("turned.jpg", exif=exif)
    assert_array_equal(read_image("turned.jpg"), np.rot90(read_image("plain.jpg"), -1, (1, 2)))


@pytest.mark.parametrize("size", [(1, 1), (3, 2), (6, 5), (6, 9), (13, 4), (40, 37)])
def test_resizing_is_bilinear_without_smoothing(size):
    Path("a.png").write_bytes(png(IMAGES[0]))
    wanted = torch.nn.functional.interpolate(torch.tensor(IMAGES[:1]).double(), size, mode="bilinear")[0]
    torch.testing.assert_close(torch.tensor(read_image("a.png", size)).double(), wanted, rtol=0, atol=0.9)


def test_resizing_gives_the_bytes_of_opencv():
    Path("a.png").write_bytes(png(np.array([[[3, 250, 77], [128, 9, 201]]], np.uint8)))
    recorded = [[3, 38, 144, 250, 176, 102, 77], [66, 74, 102, 130, 133, 138, 139], [128, 111, 60, 9, 91, 173, 201]]
    assert read_image("a.png", (3, 7), color=False)[0].tolist() == recorded


def test_what_cannot_be_read_is_named():
    Path("page.jpg").write_text("<html>")
    Image.fromarray(np.ones((2, 2), np.float32)).save("float.tif")
    for name, message in [("no.jpg", "cannot be read"), ("page.jpg", "is not an image"), ("float.tif", "32 bits")]:
        with pytest.raises(td.Error, match=f"{name}.*{message}"):
            read_image(name)
    for size in (224, (0, 3), (2.5, 3)):
        with pytest.raises(td.Error, match="size is a height and a width"):
            read_image("page.jpg", size)


@pytest.mark.parametrize("root", ["mes données/", "mes données"])
@pytest.mark.parametrize(
    "text",
    [
        "a 1.png 7\nété.png 8\nc.png -1\n",
        "\ufeffa 1.png 7\r\nété.png 8\r\n\r\nc.png -1",
        "\n  a 1.png\t7 \r \t\rété.png   8.0\r/c.png -1\n\n",
    ],
)
def test_a_list_as_people_save_it(text, root):
    Path("mes données").mkdir()
    for name, image in zip(["a 1.png", "été.png", "c.png"], IMAGES, strict=True):
        Path("mes données", name).write_bytes(png(image))
    Path("ma liste é.txt").write_bytes(text.encode())
    net = net_of(ImageData(source="ma liste é.txt", root_folder=root, batch_size=3))
    assert_equal(batches(td.Net.parse(net.to_prototxt()), 1), [IMAGES, np.array([7, 8, -1])])


def test_images_are_resized_and_turned_grey():
    for name, shape in (("x_a.png", (3, 9, 4)), ("x_b.png", (1, 2, 7))):
        Path(name).write_bytes(png(pictures(1, shape)[0]))
    Path("list").write_text("a.png 0\nb.png 1\n")
    net = net_of(ImageData(source="list", root_folder="x_", batch_size=2, new_height=5, new_width=3, is_color=False))
    assert net.shapes["data"] == (2, 1, 5, 3)
    assert_array_equal(batches(net, 1)[0], [read_image(name, (5, 3), False) for name in ("x_a.png", "x_b.png")])
    with pytest.raises(td.Error, match=r"x_b.png has the shape \(3, 2, 7\), but x_a.png"):
        batches(net_of(ImageData(source="list", root_folder="x_", batch_size=2)), 1)
    with pytest.raises(td.Error, match="new_height is 5 and new_width is 0"):
        ImageData(source="list", new_height=5)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a.png 1\n\nb.png\n", ", line 3: 'b.png' does not end in a space and a whole number"),
        (b"a.png 0.5\n", ", line 1: 'a.png 0.5' does not end"),
        (b"\r\n \n", " is empty"),
        ("a.png 1\n".encode("utf-16"), " is not UTF-8 text"),
        (b"\nb.png 1\n", ", line 2: .*b.png: cannot be read"),
    ],
)
def test_a_bad_list_is_named_with_its_line(content, message):
    Path("list").write_bytes(content)
    with pytest.raises(td.Error, match=f'"source".*list{message}'):
        net_of(ImageData(source="list"))
