"""From Hydra's overrides to typed settings. Nothing else imports Hydra or OmegaConf."""
