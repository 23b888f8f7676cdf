name: mtp
