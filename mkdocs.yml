site_name: narrowfloat
site_description: FP8, FP6 and FP4 tensors on the hardware you have
exclude_docs: "*.py"

theme:
  name: material
  font: false  # the theme would fetch its fonts from the network
  features: [navigation.sections, content.code.copy, search.highlight]

markdown_extensions:
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3

strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Start: index.md
  - installing.md
  - Guides:
      - guides/quantize.md
      - guides/calibrate.md
      - guides/recipes.md
      - guides/convert.md
      - guides/run.md
      - guides/serve.md
      - guides/compile.md
      - guides/export.md
      - guides/diffusion.md
      - guides/finetune.md
      - guides/train.md
      - guides/tensors.md
      - guides/exchange.md
      - guides/jax.md
      - guides/write-a-kernel.md
  - Reference:
      - api.md
      - reference/cli.md
      - reference/formats.md
      - reference/layouts.md
      - reference/numerics.md
      - reference/matmul.md
      - reference/dialects.md
      - reference/loaders.md
      - reference/families.md
      - reference/files.md
      - reference/executorch.md
      - reference/scoreboard.md
      - accuracy.md
  - Internals:
      - architecture.md
      - internals/kernels.md
      - internals/decoding.md
      - internals/calibration.md
      - internals/development.md
