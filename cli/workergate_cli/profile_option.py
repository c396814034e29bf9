"""This module interprets `--profile` for the commands that take it."""


def profile_variables(profile: str | None) -> dict[str, str]:
    """Return the settings that `--profile NAME|FILE` stands for."""
    if not profile:
        return {}
    is_file = "/" in profile or "." in profile
    return {"BACKEND": "" if is_file else profile, "ENGINE_PROFILE": profile if is_file else ""}
