"""The suite. Change the odd cells and the awkward sizes now and then: nothing should be tuned on them."""

from benchmarks.corners import CORNERS
from benchmarks.models import CNN, MLP, CharLM, Inference, Model, Sampling, Seq2Seq, Transformer, Trivial

SUITE: dict[str, Model] = {
    "lstm-tiny": CharLM("lstm", layers=1, hidden=100, rows=1, steps=25),
    "lstm-small": CharLM("lstm", layers=2, hidden=128, rows=50, steps=50),
    "lstm-large": CharLM("lstm", layers=2, hidden=512, rows=64, steps=100),
    "gru": CharLM("gru", layers=2, hidden=256, rows=32, steps=64),
    "rnn": CharLM("rnn", layers=1, hidden=256, rows=32, steps=64),
    "lnlstm": CharLM("lnlstm", layers=1, hidden=256, rows=32, steps=64),
    "mlp": MLP(widths=(784, 256, 256, 10), rows=128),
    "transformer": Transformer(layers=4, width=128, heads=4, rows=12, steps=64),
    "cnn": CNN(channels=(3, 32, 64), side=32, rows=32),
    "seq2seq": Seq2Seq(hidden=128, rows=32, lengths=((12, 15), (31, 26), (20, 23))),
    "linear-recurrence": CharLM("linear", layers=2, hidden=256, rows=32, steps=128),
    "lstm-classes": CharLM("lstm", layers=2, hidden=128, rows=50, steps=50, classes=5896),
    "lstm-long": CharLM("lstm", layers=1, hidden=128, rows=4, steps=1000),
    "lstm-float64": CharLM("lstm", layers=2, hidden=128, rows=50, steps=50, dtype="float64"),
    "lstm-awkward": CharLM("lstm", layers=2, hidden=75, rows=7, steps=43, classes=83, embed=37),
    "mlstm": CharLM("mlstm", layers=1, hidden=200, rows=24, steps=60),
    "mgu-awkward": CharLM("mgu", layers=2, hidden=151, rows=13, steps=61, classes=89, embed=45),
    "inference": Inference("lstm", layers=2, hidden=128, rows=50, steps=50),
    "sampling": Sampling("lstm", layers=2, hidden=128, rows=1, steps=100),
    "trivial": Trivial(),
}
WORKLOADS = SUITE | CORNERS
