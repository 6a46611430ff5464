"""The stages that a gradient call goes through: read, transform, plan, rewrite, describe."""
