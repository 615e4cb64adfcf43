"""Lhotse's Shar folders: numbered files of cuts, each with a tar of its audio or of its features."""

import os
import re
from pathlib import Path

from speech_datamodule.manifests.tar_shards import members, open_locally

SHAR_CUTS = re.compile(r"cuts((?:\.\d+)?)\.jsonl(?:\.gz)?")


def shar_cuts(folder: Path) -> list[Path]:
    return [file for file in sorted(folder.glob("cuts.*")) if shar_tars(file)]


def shar_tars(cuts: Path) -> dict[str, Path]:
    """Returns the tars beside a file of cuts, keyed by the field that they hold."""
    if not (name := SHAR_CUTS.fullmatch(cuts.name)):
        return {}
    tars = {kind: cuts.with_name(f"{kind}{name[1]}.tar") for kind in ("recording", "features")}
    return {kind: tar for kind, tar in tars.items() if tar.exists()}


def cut_files(path: Path) -> list[Path]:
    return [file for file in sorted(path.iterdir()) if SHAR_CUTS.fullmatch(file.name)] if path.is_dir() else [path]


def shar_members(cuts: Path) -> dict[str, dict[str, str]]:
    """Returns the location of each cut's recording and features in those tars."""
    return {
        kind: {
            os.path.splitext(member.name)[0]: f"{tar.name}:{member.offset_data}:{member.size}"
            for member, _ in members(str(tar), open_locally)
            if not member.name.endswith((".json", ".nodata", ".nometa"))
        }
        for kind, tar in shar_tars(cuts).items()
    }
