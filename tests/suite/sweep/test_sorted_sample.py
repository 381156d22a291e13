from dataclasses import replace

import numpy as np

import ibpbench as ib
from ibpbench.suite.runs.encoding import decode, encode


def test_a_score_on_the_first_examples_of_sorted_data_is_not_reused(tmp_path):
    data = ib.load_dataset("synthetic", limit=16)
    data = data.take(np.argsort(data.labels, kind="stable"))

    def swept():
        settings = {"width": 4, "eps": 0.01, "epochs": 1, "sample": 4, "bound": "crown-ibp"}
        ib.sweep(data=data, backend="numpy", out=tmp_path, **settings)
        (path,) = tmp_path.glob("*.run.json")
        return path, decode(path.read_bytes())

    path, record = swept()
    as_before = [
        replace(score, clean_error=1.0, rigorous=False) if score.split == "train4" else score
        for score in record.scores
    ]
    path.write_text(encode(replace(record, scores=as_before)))
    assert swept()[1].scores == record.scores
