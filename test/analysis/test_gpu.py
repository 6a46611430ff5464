"""What can be shown for a GPU without one: Grappler's passes, and the estimates."""

import tensorflow as tf
from support import ROWS, WIDTH, loss_of
from tensorflow.core.protobuf import device_properties_pb2
from tensorflow.python.grappler import cluster, tf_optimizer

import memory_saving_gradients as msg
from benchmarks.measure import MIB
from memory_saving_gradients._analysis import costs
from memory_saving_gradients._analysis.shapes import Shapes
from memory_saving_gradients._target import Target

GPU = "/gpu:0"


def optimised_for_a_gpu(step, *specs):
    """The nodes of the graph and of its functions, after the layout and mixed precision passes."""

    def placed(*args):
        with tf.device(GPU):
            return step(*args)

    traced = tf.function(placed, autograph=False).get_concrete_function(*specs)
    with traced.graph.as_default():
        meta = tf.compat.v1.train.export_meta_graph(graph_def=traced.graph.as_graph_def())
    meta.collection_def["train_op"].node_list.value.extend(t.name for t in traced.outputs)
    card = device_properties_pb2.DeviceProperties(
        type="GPU",
        memory_size=2**36,
        environment={"architecture": "9", "cuda": "12080", "cudnn": "9700"},
    )
    devices = [
        device_properties_pb2.NamedDevice(name="/device:GPU:0", properties=card),
        device_properties_pb2.NamedDevice(name="/device:CPU:0", properties={"type": "CPU"}),
    ]
    config = tf.compat.v1.ConfigProto()
    config.graph_options.rewrite_options.auto_mixed_precision = "ON"
    graph = tf_optimizer.OptimizeGraph(config, meta, cluster=cluster.Cluster(devices=devices))
    return list(graph.node), [node for f in graph.library.function for node in f.node_def]


def ancestors(nodes, name):
    inputs = {node.name: [i.lstrip("^").split(":")[0] for i in node.input] for node in nodes}
    found = [name]
    for each in found:
        found += [parent for parent in inputs[each] if parent not in found]
    return found


def convolutions(x, kernels, **options):
    for kernel in kernels:
        x = tf.nn.relu(tf.nn.conv2d(x, kernel, 1, "SAME"))
    return msg.gradients(loss_of(x), kernels, **options)


IMAGES, KERNELS = tf.TensorSpec((64, 32, 32, 16)), [tf.TensorSpec((3, 3, 16, 16))] * 16


def test_gates_survive_the_layout_and_mixed_precision_passes():
    nodes, _ = optimised_for_a_gpu(convolutions, IMAGES, KERNELS)
    copies = [n for n in nodes if n.op == "Conv2D" and n.name.startswith("recompute")]
    assert len(copies) == sum("Conv2D" in name for name in msg.last_plan().recomputed) > 8
    assert {copy.attr["T"].type for copy in copies} == {tf.float16.as_datatype_enum}
    for copy in copies:
        assert any(name.startswith("gradients") for name in ancestors(nodes, copy.name))


def test_chunks_survive_them():
    def step(x, w):
        return msg.gradients(loss_of(tf.nn.softmax(x @ w)), w)

    nodes, inner = optimised_for_a_gpu(step, tf.TensorSpec((8192, 64)), tf.TensorSpec((64, 32768)))
    assert msg.last_plan().chunked and "Softmax" in {node.op for node in (*nodes, *inner)}
    for node in (node for node in nodes if node.op == "Softmax"):
        assert any("/while/" in name for name in ancestors(nodes, node.name))


def test_opened_loops_survive_them():
    def step(gradients, x, w):
        _, last = tf.while_loop(
            lambda i, _: i < 400,
            lambda i, h: (i + 1, tf.tanh(h @ w)),
            (0, x),
            maximum_iterations=400,
        )
        return gradients(loss_of(last), w)

    def replays(gradients):
        specs = tf.TensorSpec((ROWS, WIDTH)), tf.TensorSpec((WIDTH, WIDTH))
        nodes, inner = optimised_for_a_gpu(lambda *args: step(gradients, *args), *specs)
        return sum(node.op == "Tanh" for node in (*nodes, *inner))

    assert replays(msg.gradients) > replays(tf.gradients)


def test_cudnns_workspace_is_named_and_counted_once_it_is_bounded(monkeypatch):
    def plan(**options):
        with tf.Graph().as_default(), tf.device(GPU):
            x, *kernels = (tf.compat.v1.placeholder("float32", s.shape) for s in (IMAGES, *KERNELS))
            convolutions(x, kernels, **options)
        return msg.last_plan()

    monkeypatch.delenv("TF_CUDNN_WORKSPACE_LIMIT_IN_MB", raising=False)
    unbounded = plan()
    monkeypatch.setenv("TF_CUDNN_WORKSPACE_LIMIT_IN_MB", "100")
    bounded = plan()
    assert "TF_CUDNN" in str(unbounded) and "TF_CUDNN" not in str(bounded)
    assert bounded.peak_bytes >= unbounded.peak_bytes + 95 * MIB
    # An allocator that does not round needs less room, and so less is recomputed.
    rounded = plan(memory_budget="160MiB")
    monkeypatch.setenv("TF_GPU_ALLOCATOR", "cuda_malloc_async")
    assert rounded.peak_bytes < plan(memory_budget="160MiB").peak_bytes <= 160 * MIB


def test_products_are_priced_by_dtype_on_a_gpu_alone():
    def price(device, dtype):
        with tf.Graph().as_default(), tf.device(device):
            x = tf.compat.v1.placeholder(dtype, (8192, 8192))
            op = (x @ x).op
        return costs.seconds(op, Shapes([x.op, op], {}, 1), Target.current())

    assert price(GPU, "float64") > 4 * price(GPU, "float32") > 7 * price(GPU, "bfloat16")
    assert price("/cpu:0", "float32") < 1.1 * price("/cpu:0", "bfloat16")
