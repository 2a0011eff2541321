"""Write the first images of four classes of scikit-learn's digits dataset as PNG files."""

from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits

CLASS_NAME_BY_DIGIT = {1: "one", 3: "three", 8: "eight", 9: "nine"}
IMAGES_PER_CLASS = 60

digits = load_digits()
for digit, class_name in CLASS_NAME_BY_DIGIT.items():
    class_directory = Path(__file__).parent / "digits" / class_name
    class_directory.mkdir(parents=True, exist_ok=True)
    for row_index in np.flatnonzero(digits.target == digit)[:IMAGES_PER_CLASS]:
        pixels = np.rint(digits.images[row_index] * 255 / 16).astype(np.uint8)
        Image.fromarray(pixels).save(class_directory / f"{row_index}.png", optimize=True)
