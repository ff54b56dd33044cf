import pytest

import torchdag as td

IMAGE = (1, 4, 3, 3)
SSD = [(1, 8), (1, 6), (1, 2, 8)]
BLOCKS = {
    "ConvolutionDepthwise": "convolution_param",
    "DetectionOutput": "detection_output_param",
    "Interp": "interp_param",
    "Normalize": "norm_param",
    "PriorBox": "prior_box_param",
    "ReLU6": "relu_param",
    "ROIPooling": "roi_pooling_param",
    "ShuffleChannel": "shuffle_channel_param",
    "SmoothL1Loss": "smooth_l1_loss_param",
}


@pytest.mark.parametrize(
    ("kind", "options", "shapes", "message"),
    [
        ("ConvolutionDepthwise", "num_output: 4 kernel_size: 1 group: 2", [IMAGE], "group is 2.*4 channels"),
        ("ConvolutionDepthwise", "num_output: 6 kernel_size: 1", [IMAGE], "num_output is 6.*4 channels"),
        ("DetectionOutput", "", SSD, '"num_classes" is missing'),
        ("DetectionOutput", "num_classes: 2", SSD, "need 4 scores for each image, not 6"),
        ("DetectionOutput", "num_classes: 3 share_location: false", SSD, "need 24 offsets for each image, not 8"),
        ("DetectionOutput", "num_classes: 3", [(2, 8), *SSD[1:]], "one batch size"),
        ("DetectionOutput", "num_classes: 3", [*SSD[:2], (1, 1, 8)], "must be priors"),
        ("DetectionOutput", "num_classes: 3", [*SSD[:2], (2, 2, 8)], "priors are for 2 images"),
        ("DetectionOutput", "num_classes: 3 clip: true normalized_bbox: false", SSD, "fourth bottom"),
        ("DetectionOutput", "num_classes: 3 nms_param { eta: 2 }", SSD, "eta must be"),
        ("DetectionOutput", "num_classes: 3 objectness_score: 0.1", SSD, "objectness_score"),
        ("Interp", "", [IMAGE], "exactly one way"),
        ("Interp", "zoom_factor: 2 height: 3 width: 3", [IMAGE], "exactly one way"),
        ("Interp", "zoom_factor: 2", [IMAGE, IMAGE], "exactly one way"),
        ("Interp", "height: 3", [IMAGE], "both height and width"),
        ("Interp", "zoom_factor: 2 pad_end: 1", [IMAGE], "can only crop"),
        ("Interp", "zoom_factor: 2 pad_end: -3", [IMAGE], "leave nothing"),
        ("Interp", "zoom_factor: 2", [(3, 3)], "4 axes"),
        ("Normalize", "", [(3,)], "axis 1 is outside"),
        ("Normalize", "eps: -1", [IMAGE], "eps must not be negative"),
        ("PriorBox", "", [IMAGE] * 2, "give min_size"),
        ("PriorBox", "min_size: 0", [IMAGE] * 2, "min_size must be above 0"),
        ("PriorBox", "min_size: 3 max_size: 2", [IMAGE] * 2, "max_size 2.0 must be above min_size 3.0"),
        ("PriorBox", "min_size: [1, 2] max_size: 3", [IMAGE] * 2, "min_size has 2 values and max_size 1"),
        ("PriorBox", "min_size: 1 variance: [1, 2]", [IMAGE] * 2, "give 1 or 4"),
        ("PriorBox", "min_size: 1 step_h: 2", [IMAGE] * 2, "step_h has 1 values and step_w 0"),
        ("PriorBox", "min_size: 1 step: 1 step_h: 2 step_w: 2", [IMAGE] * 2, "step or step_h and step_w"),
        ("PriorBox", "min_size: 1 width: 2 height: 2", [IMAGE] * 2, "min_size or height and width"),
        ("PriorBox", "min_size: 1", [IMAGE, (3, 3)], "4 axes"),
        ("ReLU6", "negative_slope: 0.1", [IMAGE], '"negative_slope"'),
        ("ROIPooling", "pooled_h: 1", [IMAGE, (2, 5)], '"pooled_w" is missing'),
        ("ROIPooling", "pooled_h: 1 pooled_w: 1", [IMAGE, (5, 4)], "rows of 5"),
        ("ShuffleChannel", "group: 3", [IMAGE], "group 3 does not divide the 4 channels"),
        ("SmoothL1Loss", "sigma: 0", [IMAGE] * 2, "sigma must be above 0"),
        ("SmoothL1Loss", "} loss_param { normalize: true", [IMAGE] * 2, '"normalize" in loss_param'),
        ("SmoothL1Loss", "", [IMAGE, IMAGE, (1, 4)], "must agree"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(kind, options, shapes, message):
    inputs = "".join(f'input: "x{i}" input_shape {{ dim: {list(shape)} }}\n' for i, shape in enumerate(shapes))
    bottoms = " ".join(f'bottom: "x{i}"' for i in range(len(shapes)))
    block = f"{BLOCKS[kind]} {{ {options} }}"
    with pytest.raises(td.Error, match=f'(?=.*"it").*{message}'):
        td.Net.parse(f'{inputs} layer {{ name: "it" type: "{kind}" {bottoms} top: "y" {block} }}')
