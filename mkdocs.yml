site_name: pytest-dataloader
site_dir: build/site
# Plain file names let the built pages be opened from a folder.
use_directory_urls: false
theme:
  name: material
  # The manual fetches nothing from elsewhere.
  font: false
  features: [navigation.sections, content.code.copy]
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - Start: index.md
  - Tutorial: tutorial.md
  - libraries.md
  - How to:
      - how-to/bus-error.md
      - how-to/worker-died.md
      - how-to/bad-sample.md
      - how-to/cannot-pickle.md
      - how-to/cuda.md
      - how-to/open-files.md
      - how-to/hang.md
      - how-to/repeated-data.md
      - how-to/several-ranks.md
      - how-to/resume.md
      - how-to/between-epochs.md
      - ci.md
  - Reference:
      - fixture.md
      - settings.md
      - commands.md
      - scripts.md
      - scan.md
      - watch.md
      - profile.md
      - findings.md
      - causes.md
      - looks.md
      - output.md
      - how-it-runs.md
      - platforms.md
      - reproducers.md
      - json.md
      - extending.md
      - figures.md
  - glossary.md
  - architecture.md
