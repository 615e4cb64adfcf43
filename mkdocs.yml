site_name: speech_datamodule
site_description: Fast, exact Lightning DataModules for speech
use_directory_urls: false
extra_css: [site.css]
hooks: [scripts/docs_hook.py]
watch: [README.md, CONTRIBUTING.md, examples]

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]

markdown_extensions:
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

not_in_nav: examples/*

nav:
  - Home: index.md
  - Learn:
      - install.md
      - tutorial.md
      - concepts.md
      - migrating.md
  - Train a model:
      - speech-to-text.md
      - pretrained-models.md
      - chat.md
      - audio.md
      - text-to-speech.md
      - text.md
      - tasks.md
      - evaluation.md
      - long-recordings.md
      - model-outputs.md
      - examples/index.md
  - Shape the data:
      - formats.md
      - sources.md
      - features.md
      - commands.md
  - Large runs:
      - scale.md
      - long-runs.md
      - loops.md
  - Reference:
      - configuration.md
      - api.md
      - guarantees.md
      - performance.md
      - changelog.md
  - Develop:
      - contributing.md
      - architecture.md
