"""Write tumours.csv from scikit-learn's breast cancer dataset. See CREDITS.md."""

from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.datasets import load_breast_cancer

data = load_breast_cancer(as_frame=True)
table = data.frame.filter(like="mean ")
table = table.rename(columns=lambda name: name.removeprefix("mean ").replace(" ", "_"))
table.insert(0, "case", [f"case-{row_index:03}" for row_index in range(len(table))])
table["size"] = pd.qcut(table.pop("area"), 3, labels=["small", "medium", "large"])
missing_indices = np.random.RandomState(0).choice(len(table), 28, replace=False)
table.loc[missing_indices, "texture"] = np.nan
table["diagnosis"] = data.target_names[data.target]
table.to_csv(Path(__file__).with_name("tumours.csv"), index=False)
