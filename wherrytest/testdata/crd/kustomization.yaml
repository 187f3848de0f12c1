# Laid out as kubebuilder does it.
resources:
- bases/boats.yaml

patches:
- path: patches/label.yaml

configurations:
- kustomizeconfig.yaml
