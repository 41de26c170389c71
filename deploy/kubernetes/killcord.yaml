version: 1
extends: default
identity: required
