# Written by `make lock` from pyproject.toml.
channels:
  - conda-forge
dependencies:
  - python=3.11
  - pip
  - pip:
      - cloudpickle==3.1.3
      - joblib==1.6.0
      - narwhals==2.31.0
      - natsort==8.4.0
      - numpy==2.4.6
      - packaging==25.0
      - pandas==3.1.2
      - pillow==13.0.0
      - prettytable==3.19.0
      - pyarrow==26.0.1
      - python-calamine==0.12.0
      - python-dateutil==4.0.0
      - pyyaml==6.0.5
      - scikit-learn==1.9.1
      - scipy==1.17.1
      - skops==0.16.0
      - threadpoolctl==3.8.0
      - tzdata==2026.6
      - wcwidth==0.9.7
