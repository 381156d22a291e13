"""Loading a CSV file of MNIST's size."""

from pathlib import Path

from .common import Once

ROWS = 60_000


class LoadCsv(Once):
    """A header and 60,000 rows of a label and 784 pixels: the shipped digits, repeated."""

    def setup_cache(self) -> str:
        from itertools import cycle, islice

        import ibpbench as ib

        digits = ib.load_dataset("mnist-2v5", scale=1)
        images, labels = digits.x.astype(int), [2 if sign > 0 else 5 for sign in digits.y]
        lines = [
            ",".join(map(str, [label, *image.ravel().tolist()])) + "\n"
            for image, label in zip(images, labels, strict=True)
        ]
        path = Path("digits.csv").resolve()  # asv runs this in a folder that it later removes
        with path.open("w", encoding="utf-8") as file:
            file.write(",".join(["label", *(f"pixel{i}" for i in range(784))]) + "\n")
            file.writelines(islice(cycle(lines), ROWS))
        return str(path)

    def setup(self, path: str) -> None:
        import ibpbench as ib

        self.load = ib.load_dataset

    def time_load(self, path: str) -> None:
        self.load(path)

    def peakmem_load(self, path: str) -> None:
        self.load(path)
