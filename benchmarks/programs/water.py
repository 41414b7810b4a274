"""OpenMM: ten steps of a box of water."""

import openmm
from openmm import app, unit

field = app.ForceField("amber14/tip3p.xml")
box = app.Modeller(app.Topology(), [])
box.addSolvent(field, boxSize=openmm.Vec3(2.5, 2.5, 2.5) * unit.nanometer)
system = field.createSystem(box.topology, nonbondedMethod=app.PME, constraints=app.HBonds)
integrator = openmm.VerletIntegrator(0.001 * unit.picoseconds)
platform = openmm.Platform.getPlatformByName("CUDA")
context = openmm.Context(system, integrator, platform, {"DeterministicForces": "true"})
context.setPositions(box.positions)
integrator.step(10)
energy = context.getState(getEnergy=True).getPotentialEnergy()
print(f"{energy.value_in_unit(unit.kilojoule_per_mole):.5g} kJ/mol")
