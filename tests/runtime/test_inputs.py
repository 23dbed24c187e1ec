import tracemalloc

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import workbench as wb
from tests.support.examples import from_text
from workbench.runtime.inputs.generated import generated_inputs
from workbench.runtime.inputs.sets import input_sets

A, B = np.float32([1, 2]), np.float32([10, 30])


def one(dtype="float"):
    return from_text("y = Identity(x)", f"({dtype}[2] x) => ({dtype}[2] y)")


def two():
    return from_text("y = Sub(b, a)", "(float[2] a, float[2] b) => (float[2] y)")


@pytest.mark.parametrize("given", [[1, 2], (1.0, 2.0), np.float64([1, 2]), {"x": range(1, 3)}, (A,), A.astype(">f4")])
def test_inputs_are_converted_to_the_declared_dtype(given):
    np.testing.assert_array_equal(wb.run(one(), given).value("y"), A, strict=True)


@pytest.mark.parametrize(
    ("dtype", "value"), [("int64", 1.5), ("uint8", -1), ("int32", 2**40), ("float16", 1e6), ("bool", 2)]
)
def test_a_change_of_value_is_an_error(dtype, value):
    with pytest.raises(wb.WorkbenchError, match="cannot hold its value"):
        wb.run(one(dtype), [1, value])


def test_a_mistyped_name_lists_the_inputs():
    for given in {"a": A, "c": B}, A:
        with pytest.raises(wb.WorkbenchError, match='Its inputs are "a" and "b"'):
            wb.run(two(), given)


def test_a_tuple_gives_the_inputs_in_order():
    assert wb.run(two(), (A, B)).value("y").tolist() == [9, 28]


def test_the_items_of_a_sequence_are_converted():
    graph = from_text("y = ConcatFromSequence<axis = 0>(x)", "(seq(float[2]) x) => (float[4] y)")
    assert wb.run(graph, {"x": [np.float64([1, 2]), [3, 4]]}).value("y").dtype == np.float32


def test_numpy_files(tmp_path):
    np.savez(tmp_path / "named.npz", b=B, a=A)
    np.savez_compressed(tmp_path / "in order.npz", A, B)
    np.save(tmp_path / "x.npy", A)
    for name in "named.npz", "in order.npz":
        assert wb.run(two(), str(tmp_path / name)).value("y").tolist() == [9, 28]
    assert wb.run(one(), tmp_path / "x.npy").value("y").tolist() == [1, 2]


def test_numpy_files_that_cannot_be_used(tmp_path):
    np.save(tmp_path / "dict.npy", {"x": A})
    np.savez(tmp_path / "cut.npz", x=A)
    (tmp_path / "cut.npz").write_bytes((tmp_path / "cut.npz").read_bytes()[:-30])
    for name, words in {
        "dict.npy": "never unpickled",
        "cut.npz": "cut short",
        "none": "No such",
        ".": "no input_0.pb",
    }.items():
        with pytest.raises(wb.WorkbenchError, match=words):
            wb.run(one(), tmp_path / name)


def test_one_onnx_tensor(tmp_path):
    onnx.save_tensor(numpy_helper.from_array(A, "any name"), tmp_path / "x.pb")
    assert wb.run(one(), tmp_path / "x.pb").value("y").tolist() == [1, 2]
    wb.save(one(), tmp_path / "m.onnx")
    with pytest.raises(wb.WorkbenchError, match="a model"):
        wb.run(one(), tmp_path / "m.onnx")


@pytest.mark.parametrize(("names", "expected"), [(["", ""], 9), (["p", "q"], 9), (["a", "b"], 9), (["b", "a"], -9)])
def test_a_test_data_set_goes_by_name_and_else_by_position(names, expected, tmp_path):
    (folder := tmp_path / "test_data_set_0").mkdir()
    for index, (array, name) in enumerate(zip([A, B], names, strict=True)):
        onnx.save_tensor(numpy_helper.from_array(array, name), folder / f"input_{index}.pb")
    onnx.save_tensor(numpy_helper.from_array(A, "y"), folder / "output_0.pb")
    assert wb.run(two(), folder).value("y")[0] == expected
    with pytest.raises(wb.WorkbenchError, match="test_data_set_0"):
        wb.run(two(), tmp_path)


def test_a_test_data_set_may_hold_sequences_and_optionals(tmp_path):
    graph = from_text("y = OptionalGetElement(o)", "(seq(float[2]) s, optional(float[2]) o) => (float[2] y)")
    (tmp_path / "input_0.pb").write_bytes(numpy_helper.from_list([A, B]).SerializeToString())
    (tmp_path / "input_1.pb").write_bytes(numpy_helper.from_optional(B).SerializeToString())
    trace = wb.run(graph, tmp_path)
    np.testing.assert_array_equal(trace.inputs["s"], [A, B])
    assert trace.value("y").tolist() == [10, 30]


def generated(graph, **dims):
    trace = wb.run(graph, dims=dims)
    assert trace.findings == []
    assert trace.generated == graph.inputs
    return trace.inputs


def decoder(mask_axis):
    b = wb.Builder()
    ids = b.input("input_ids", ("batch_size", "sequence_length"), "int64")
    positions = b.input("position_ids", ("batch_size", "sequence_length"), "int64")
    mask = b.input("attention_mask", ("batch_size", mask_axis), "int64")
    past = b.input("past_key_values.0.key", ("batch_size", "past_sequence_length", 4))
    new = b.Gather(np.ones((5, 4), "f"), ids) + b.Gather(np.ones((64, 4), "f"), positions)
    return b.build(b.Concat(past, new, axis=1) * b.Unsqueeze(b.Cast(mask, to="float32"), axes=[2]))


@pytest.mark.parametrize(
    "axis", ["past_sequence_length + 1", "total_sequence_length", "past_sequence_length + sequence_length"]
)
def test_a_decoder_gets_a_mask_over_its_cache_and_its_tokens(axis):
    inputs = generated(decoder(axis), past_sequence_length=3, sequence_length=2, batch_size=2)
    assert inputs["attention_mask"].tolist() == [[1] * 5] * 2
    assert inputs["position_ids"].tolist() == [[3, 4]] * 2
    inputs = generated(decoder(axis))
    assert inputs["attention_mask"].shape == (1, 16)
    assert 0 <= inputs["input_ids"].min() < inputs["input_ids"].max() < 5


def test_a_mask_with_no_room_for_a_cache_gets_an_empty_one():
    assert generated(decoder("sequence_length"))["past_key_values.0.key"].shape == (1, 0, 4)


def test_an_axis_may_be_a_formula_of_others():
    b = wb.Builder()
    x, y = b.input("x", ("s0",)), b.input("y", ("2*s0",))
    inputs = generated(b.build(b.Concat(x, x, axis=0) + y, b.Neg(b.input("z", ("odd name?", "(s0 + 1)//2")))), s0=5)
    assert (inputs["y"].shape, inputs["z"].shape) == ((10,), (8, 3))


def test_sound_gets_its_features_from_the_weights_and_room_for_the_kernel():
    b = wb.Builder()
    graph = b.build(
        b.Conv(b.input("x", ("batch", "feature_size", "time")), b.parameter("w", np.ones((2, 80, 400), "f")))
    )
    assert generated(graph)["x"].shape == (1, 80, 512)


def test_values_suit_what_reads_them():
    b = wb.Builder()
    logits, labels = b.input("logits", (50, 3)), b.input("labels", (50,), "int64")
    picks = b.input("picks", (40, 2), "int64")
    others = b.input("key_padding_mask", (2,), "bool"), b.input("input_lengths", (1,), "int64")
    graph = b.build(b.SoftmaxCrossEntropyLoss(logits, labels), b.GatherND(logits, picks), *others)
    inputs = generated(graph)
    assert set(inputs["labels"]) == set(inputs["picks"].flat) == {0, 1, 2}
    assert not inputs["key_padding_mask"].any()
    np.testing.assert_array_equal(generated(graph)["logits"], inputs["logits"])


def test_lengths_are_those_of_the_tokens():
    b = wb.Builder()
    graph = b.build(b.input("input", ("batch", "phonemes"), "int64"), b.input("input_lengths", ("batch",), "int64"))
    assert generated(graph, phonemes=11)["input_lengths"].tolist() == [11]


def test_sizes_that_cannot_be_used():
    for dims, words in [
        ({"batch": 2}, "Its dynamic axes are"),
        ({"batch_size": -1}, "0 or more"),
        ({"batch_size": 10**9}, "limit"),
    ]:
        with pytest.raises(wb.WorkbenchError, match=words):
            wb.run(decoder("total"), dims=dims)


def test_an_input_may_be_given_its_whole_shape():
    b = wb.Builder()
    graph = b.build(b.input("x", (None, "width")), b.input("y", ("width",)))
    assert [value.shape for value in generated(graph, x=(5, 3)).values()] == [(5, 3), (3,)]
    with pytest.raises(wb.WorkbenchError, match="no input"):
        generated(graph, z=(1,))


def test_indices_leave_room_for_an_offset_and_divisors_are_not_zero():
    b = wb.Builder()
    ids, classes, divisors = (
        b.input("ids", (99,), "int64"),
        b.input("c", (99,), "int64"),
        b.input("d", (2000,), "uint8"),
    )
    picked = b.Gather(np.arange(6.0), b.Concat(np.int64([0]), 2 + ids, axis=0))
    inputs = generated(b.build(picked, b.OneHot(classes, 3, np.float32([0, 1])), divisors / divisors))
    assert (set(inputs["ids"]), set(inputs["c"]), inputs["d"].min()) == ({0, 1, 2, 3}, {0, 1, 2}, 1)


def test_an_optional_input_is_generated_empty():
    graph = from_text("y = OptionalHasElement(x)", "(optional(float[2]) x) => (bool y)")
    assert not wb.run(graph).value("y")


def test_each_input_may_have_a_file_of_its_own(tmp_path):
    np.save(tmp_path / "a.npy", A)
    np.save(tmp_path / "b.npy", B)
    np.savez(tmp_path / "both.npz", a=A, b=B)
    by_name = {"a": tmp_path / "a.npy", "b": str(tmp_path / "both.npz")}
    for given in tmp_path, by_name, [A, [10, 30]], {"a": numpy_helper.from_array(A), "b": B}:
        assert wb.run(two(), given).value("y").tolist() == [9, 28]
    with pytest.raises(wb.WorkbenchError, match='and no "x"'):
        wb.run(one(), {"x": tmp_path / "both.npz"})


@pytest.mark.parametrize("given", [np.ma.array(A, mask=[0, 1]), np.zeros(2, "datetime64[s]"), [[1], [1, 2]], A * 1j])
def test_what_is_no_plain_array_of_numbers_is_refused(given):
    with pytest.raises(wb.WorkbenchError, match="cannot be read as an array"):
        wb.run(one(), given)


@pytest.mark.parametrize("dtype", ["uint8", "float16", "float32", "int32", "bool"])
@pytest.mark.parametrize("name", ["x", "mask", "position"])
def test_generating_takes_little_more_memory_than_the_input(dtype, name):
    b = wb.Builder()
    graph = b.build(b.Identity(b.input(name, (4_000_000,), dtype)))
    tracemalloc.start()
    array = generated_inputs(graph, [name], {}, wb.Limits())[name]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < array.nbytes + 3e6


@pytest.mark.parametrize(
    ("nodes", "inputs", "shapes"),
    [
        ("t = Transpose(x) y = Acosh(t)", "float[2, 3] x", [(2, 3)]),
        ("y = Add(a, b)", "float[1, 4] a, float[2, M] b", [(1, 4), (2, 4)]),
        ("y = Concat<axis = 1>(a, b)", "float[5, 4] a, float[batch, 3] b", [(5, 4), (5, 3)]),
        (
            "t = Relu(a) u = MatMul(t, w) y = Add(u, b)",
            "float[?, ?] a, float[5, 7] w, float[L] b",
            [(1, 5), (5, 7), (7,)],
        ),
        ("s = Constant<value_ints = [1, 784]>() y = Reshape(x, s)", "float[batch, H, W] x", [(1, 28, 28)]),
        ("y = Reshape(x, s)", "float[2, 3, 4] x, int64[2] s", [(2, 3, 4), (2,)]),
        ("t = Cast<to = 7>(s) y = Reshape(x, t)", "float[2, 3] x, int32[4] s", [(2, 3), (4,)]),
        ('y = Resize(x, "", s)', "float[1, 1, 2, 2] x, float[4] s", [(1, 1, 2, 2), (4,)]),
    ],
)
def test_inputs_are_made_to_fit(nodes, inputs, shapes):
    assert [value.shape for value in generated(from_text(nodes, f"({inputs}) => (y)")).values()] == shapes


def test_the_model_is_not_blamed_for_sizes_that_were_made_up():
    graph = from_text("t = Concat<axis = 0>(a, a, a) y = Add(t, b)", "(float[M] a, float[3333] b) => (y)")
    assert generated(graph)["a"].shape == (1111,)
    graph = from_text("t = Concat<axis = 0>(a, c) y = Add(t, b)", "(float[M] a, float[50] b, float[9] c) => (y)")
    with pytest.raises(wb.WorkbenchError, match=r"Could not generate inputs .* With M = 8: Add"):
        wb.run(graph)


@pytest.mark.parametrize("inputs", ["float[batch, T, 4] x", "float[batch, 2, 4] x"])
def test_a_mismatch_at_any_size_is_the_models(inputs):
    nodes = "s = Constant<value_ints = [0, 0, -1]>() t = Reshape(x, s) y = MatMul(t, w)"
    [finding] = wb.run(from_text(nodes, f"({inputs}, float[5, 3] w) => (y)")).findings
    assert finding.message.startswith("MatMul")


@pytest.mark.parametrize("target", [[4, 12], [-1, 5]])
def test_the_batch_is_not_bent_to_suit_a_constant(target):
    graph = from_text(f"s = Constant<value_ints = {target}>() y = Reshape(x, s)", "(float[batch, 12] x) => (y)")
    assert wb.run(graph).findings[0].message.startswith("Reshape")


def test_grouped_attention_gets_its_head_size():
    graph = from_text(
        "y, k2, v2 = com.microsoft.GroupQueryAttention<num_heads = 4, kv_num_heads = 2>"
        "(q, k, v, past_k, past_v, seqlens_k, total_sequence_length)",
        "(float[batch, T, 128] q, float[batch, T, 64] k, float[batch, T, 64] v, float[batch, H, past, size] past_k, "
        "float[batch, H, past, size] past_v, int32[batch] seqlens_k, int32 total_sequence_length) => (y, k2, v2)",
    )
    trace = wb.run(graph)
    assert trace.ok
    assert (trace.inputs["past_k"].shape, trace.value("k2").shape) == ((1, 2, 8, 32), (1, 2, 16, 32))


def test_grouped_attention_behind_vendor_operators():
    graph = from_text(
        """q = com.microsoft.FusedMatMul(x, w)
        y, k2, v2 = com.microsoft.GroupQueryAttention<num_heads = 4, kv_num_heads = 2>
            (q, "", "", past_k, past_v, seqlens_k, total_seq_len)""",
        "(float[1, T, 16] x, float[16, 256] w, float[1, 2, past, size] past_k, float[1, 2, past, size] past_v, "
        "int32[1] seqlens_k, int32 total_seq_len) => (y)",
    )
    assert generated(graph)["past_v"].shape == (1, 2, 8, 32)


def test_both_signs_go_only_where_operators_are_defined():
    graph = from_text(
        "t = Sqrt(a) u = Mul(b, b) v = Log(u) w = Pow(d, c) y = Sum(t, v, w)",
        "(float[2] a, float[2] b, float[2] c, float[2] d) => (y)",
    )
    plain, signed, negative = input_sets(graph)
    assert [(array < 0).all() for array in negative.inputs.values()] == [False, True, True, False]
    np.testing.assert_equal(plain.inputs, dict(wb.run(graph).inputs))
    assert signed.description == "generated inputs of both signs"
    assert [name for name, x in signed.inputs.items() if x.min() < 0 < x.max()] == ["b", "c"]
    assert len(list(input_sets(from_text("y = Log(x)", "(float[2] x) => (y)")))) == 1


def test_a_padded_mask_and_second_sizes():
    sets = dict(input_sets(decoder("total"), {"past_sequence_length": 1}))
    assert sets["generated inputs with a padded mask"]["attention_mask"].tolist() == [[1] * 9, [1] * 6 + [0] * 3]
    assert sets["generated inputs with sequence_length = 11 and batch_size = 2"]["attention_mask"].shape == (2, 12)
    assert all(wb.run(decoder("total"), inputs).ok for inputs in sets.values())


def test_second_sizes_fit_but_a_named_axis_is_taken_at_its_word():
    graph = from_text("y = Add(a, b)", "(int32[?, 4] a, int32[?, ?] b) => (y)")
    assert [each.inputs["b"].shape for each in input_sets(graph)] == [(1, 4), (2, 4)]
    graph = from_text("y = Add(a, b)", "(int32[M] a, int32[K] b) => (y)")
    assert [each.inputs["b"].shape for each in input_sets(graph)] == [(8,), (16,)]
    graph = from_text("s = Constant<value_ints = [1, 4]>() y = Reshape(x, s)", "(int32[batch, 4] x) => (y)")
    assert [each.inputs["x"].shape for each in input_sets(graph)] == [(1, 4), (2, 4)]


def test_a_failure_on_made_up_integers_is_not_called_the_models():
    graph = from_text("t = Reshape(x, s) y = MatMul(t, w)", "(float[2, 6] x, int64[2] s, float[4, 3] w) => (y)")
    assert wb.run(graph).findings[0].message.startswith("Could not generate inputs on which MatMul")
    assert wb.run(graph, [np.ones((2, 6)), [3, 4], np.ones((4, 3))]).ok


def test_a_file_of_inputs_may_hold_the_outputs_too(tmp_path):
    b = wb.Builder()
    graph = b.build(y=b.Neg(b.input("x", (1,))))
    np.savez(tmp_path / "sample.npz", x=[1], y=[5])
    assert wb.run(graph, tmp_path / "sample.npz").outputs["y"] == [-1]
    for held in ({"y": [5]}, {"x": [1], "z": [5]}):
        np.savez(tmp_path / "other.npz", **held)
        with pytest.raises(wb.WorkbenchError, match="has no input"):
            wb.run(graph, tmp_path / "other.npz")
