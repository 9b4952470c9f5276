"""Writes the embedded sample of four hospitals. Every patient is made up by the formulas here."""

import csv
from pathlib import Path

import numpy as np

FOLDER = Path(__file__).parents[1] / "tff_adaptive/data/sample_hospitals"
# Each hospital's number of patients, their mean age, and its share of emergencies.
HOSPITALS = {
    "central": (1400, 58, 0.55),
    "coast": (450, 71, 0.35),
    "hills": (150, 66, 0.25),
    "north": (800, 52, 0.45),
}
WARDS = {"cardiology": 0.6, "general": 0.0, "respiratory": 0.5, "surgery": -0.7}


def patients(rng: np.random.Generator, count: int, mean_age: int, emergencies: float) -> dict:
    age = rng.normal(mean_age, 14, count).clip(18, 98)
    frailty = (age - 60) / 25 + rng.normal(size=count)
    is_emergency = rng.random(count) < emergencies
    ward = rng.choice(list(WARDS), count)
    days = 1 + rng.poisson(np.exp(1.2 + 0.2 * frailty))
    earlier = rng.poisson(np.exp(0.4 * frailty - 0.2))
    pressure = rng.normal(128 + 5 * frailty, 16)
    creatinine = np.exp(rng.normal(4.4 + 0.1 * frailty, 0.25))
    haemoglobin = rng.normal(13.4 - 0.4 * frailty, 1.5)
    risk = 0.025 * (age - 60) + 0.9 * is_emergency + 0.7 * earlier + 0.15 * days - 2.3
    risk += 2 * (np.log(creatinine) - 4.4) - 0.45 * (haemoglobin - 13.4) + [WARDS[w] for w in ward]
    return {
        "age": age.round().astype(int),
        "sex": rng.choice(["female", "male"], count),
        "admission": np.where(is_emergency, "emergency", "planned"),
        "ward": ward,
        "days": days,
        "earlier_stays": earlier,
        "blood_pressure": pressure.round().astype(int),
        "creatinine": np.where(rng.random(count) < 0.08, "", creatinine.round().astype(int)),
        "haemoglobin": haemoglobin.round(1),
        "readmitted": np.where(rng.logistic(size=count) < risk, "yes", "no"),
    }


def main() -> None:
    rng = np.random.default_rng(0)
    FOLDER.mkdir(exist_ok=True)
    for name, traits in HOSPITALS.items():
        columns = patients(rng, *traits)
        with (FOLDER / f"{name}.csv").open("w", newline="") as file:
            rows = zip(*columns.values(), strict=True)
            csv.writer(file, lineterminator="\n").writerows([columns, *rows])


if __name__ == "__main__":
    main()
