import numpy as np
import onnx
import pytest

from workbench.ops.core.ort import Refused, open_session, refusing


@pytest.mark.parametrize(
    ("opset", "body", "reason"),
    [
        (99, "{y = Relu(x)}", r"it knows ai.onnx up to opset \d+, and the model has opset 99"),
        (17, "{y = Erf(x)}", r"Could not find an implementation for Erf\(13\) node with name ''"),
        (
            17,
            "<int64[1] s = {7}> {y = Reshape(x, s)}",
            r"its Reshape fails: The input tensor cannot be.*\{7\}",
        ),
        (
            17,
            "<double a = {-1}, double b = {1}> {r = Relu(x) y = Clip(r, a, b)}",
            "its optimisation FuseReluClip fails: Unexpected data type for Clip 'min' input of 11",
        ),
    ],
)
def test_an_error_is_one_clause_with_no_cpp(opset, body, reason):
    text = f'<ir_version: 10, opset_import: ["": {opset}]> g (double[n] x) => (double[n] y) {body}'
    with pytest.raises(Refused, match=f"^{reason}$"), refusing():
        open_session(onnx.parser.parse_model(text).SerializeToString(), optimised=True).run(None, {"x": np.ones(2)})
